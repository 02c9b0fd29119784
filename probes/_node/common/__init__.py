"""The spool and the wire, which all code on a node shares."""
