"""All knowledge of a library. Each adapter is named for its library, and wakes when the script imports that."""
