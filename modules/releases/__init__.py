"""The serving folder, how a model is published to it, and how earlier releases bear on the next one."""
