"""What users bring, as listings that ranks can stream."""
