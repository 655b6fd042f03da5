"""What `doctor`, `trace`, `verify` and the run record know of each library: a folder for each job, a module for each
library. None is loaded until it is asked for by name, and each imports only its own library."""
