"""Schedule spaces: the templates, the auto-scheduler, and the estimate that ranks their candidates."""
