"""Plans: the jobs of a night, and the folders that are watched for dumps."""
