"""One module for each kind of cost. Each runs its scripts and returns figures."""
