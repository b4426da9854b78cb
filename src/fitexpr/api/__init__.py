"""The public interface: plain functions, the `.fit` accessors, and their result classes."""
