"""Runs in an S3, Google or Azure bucket. docs/buckets.md tells what users can rely on, and what the objects are.

The rest of the package goes on working with a plain folder, the *spool*, and a `mirror.Mirror` keeps each run's folder
and the bucket alike. In the bucket a run is immutable objects and one `index.Index` that lists them. The index also
holds the `lease.Lease`, so one conditional write both commits a checkpoint and proves that the run is still ours.
"""
