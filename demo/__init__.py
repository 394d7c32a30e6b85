"""Small trainings on real data, to have something to look at."""
