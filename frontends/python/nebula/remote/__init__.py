"""`nebula run`, `status` and `stop`: a run on real machines; see docs/internals/remote.md."""
