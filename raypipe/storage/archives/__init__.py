"""tar, tar.gz and zip archives, whose members are read in place."""
