"""Reports: the page that `luthier report` writes, with its figures and plots, and the table of `bench --profile`."""
