"""Limits on input: above what people really bring, and below what would exhaust a machine."""

MAX_PIXELS = 1_000_000_000  # in one image
MAX_IMAGE_BYTES = 8 * 2**30  # of one decoded image
MAX_RECORD_BYTES = 2**31 - 2**20  # of one training pair; a protocol buffer holds 2 GiB
MAX_CHANNELS = 32
MAX_CLASSES = 255  # class indices are bytes, and one is reserved for ignored pixels
MAX_FOLDER_DEPTH = 32
MAX_UNPACKED_BYTES = 500 * 2**30
MAX_UNPACKED_FILES = 5_000_000
