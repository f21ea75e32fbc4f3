//! Backing files that change under the target, or between two of its runs.
