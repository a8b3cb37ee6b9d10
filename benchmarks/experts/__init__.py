"""Plans against hand layouts, all priced from their compiled modules. See docs/experts.md."""
