"""The checkpoint file format. Holds the config as a dictionary."""
