"""Agreement between the ranks of one job, with no framework. docs/engines.md tells what users can rely on."""
