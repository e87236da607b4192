"""Source adapters: each knows one family of detectors, and makes a `Pipeline` of it."""
