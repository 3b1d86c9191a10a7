"""Running a padded batch as one row of its real tokens."""
