"""One file for each command: flags in, library call, printing out."""
