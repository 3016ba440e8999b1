"""The public functions. The compiler is imported when one is called, so that a time budget covers that too."""
