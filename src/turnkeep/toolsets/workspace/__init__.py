"""Tools that read and change the files of one folder."""
