"""The version of each method. Raise one whenever the same input would give another result.

The fingerprint and the caches rest on these numbers, so a comment or a moved file trains nothing again.
tests/modules/test_methods.py fails if a method's results change and its number does not.
"""

READING = 4  # from users' files to records, and Transform's preprocessing
TRAINING = 4  # from records to a SavedModel: the plan, the networks, the steps and the thresholds
SCORING = 1  # from masks to scores, which also choose checkpoints and thresholds
