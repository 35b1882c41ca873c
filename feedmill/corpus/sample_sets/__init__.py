"""Post-training samples that are split, weighted and shuffled, and the formats in which trainers read them."""
