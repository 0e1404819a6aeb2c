"""Sessions as files: a lossless export that can be imported, and pages for reading."""
