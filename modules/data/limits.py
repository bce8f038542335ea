"""Limits on input: above what people really bring, and below what would exhaust a machine."""

MAX_PIXELS = 1_000_000_000  # in one image
MAX_IMAGE_BYTES = 8 * 2**30  # of one decoded image
MAX_IMAGE_FILE_BYTES = 2 * MAX_IMAGE_BYTES  # leaves room for a TIFF's smaller copies of its picture
MAX_RECORD_BYTES = 2**31 - 2**20  # of one training pair; a protocol buffer holds 2 GiB
MAX_SLICES = 65_535  # in one stack, over all its time points
MAX_STACK_BYTES = 256 * 2**30  # unpacked; they are on disk, and never in memory
MAX_CHANNELS = 32
MAX_CLASSES = 255  # class indices are bytes, and one is reserved for ignored pixels
MAX_OBJECTS = 65_535  # in one labelled image; a record has two bytes for their numbers
# Drawing a shape takes time in proportion to its outline, and the COCO tools take 55 bytes for each pixel of it.
MAX_SHAPE_OUTLINE = 5_000_000  # pixels
MAX_IMAGE_OUTLINE = 50_000_000  # of all the shapes of one image
MAX_SHAPE_POINTS = 1_000_000
MAX_LABELME_POINTS = 100_000  # Pillow draws those shapes, in time that grows with the square of their points
MAX_ROI_BYTES = 2**28  # of one image's ImageJ ROIs, unpacked
MAX_FOLDER_DEPTH = 32
MAX_UNPACKED_BYTES = 500 * 2**30
MAX_UNPACKED_FILES = 5_000_000
