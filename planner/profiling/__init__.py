"""Times hardware, reads other people's timings, and fits profiles to both."""
