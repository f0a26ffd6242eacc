"""Files, hashes, tensors, CSV and progress output. This layer does not depend on models or datasets."""
