"""What `tasklogs` and `serving` share."""
