"""Proof and explanation: verify, trace, doctor, and running a script with no file touched."""
