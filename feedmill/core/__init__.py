"""What all jobs share. It knows no job, and no Prefect."""
