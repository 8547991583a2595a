"""The user's own task: questions, marking, the samplers to compare, and the verdict. See docs/tasks.md."""
