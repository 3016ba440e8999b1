"""The page that `luthier report` writes: its figures, its plots and its HTML."""
