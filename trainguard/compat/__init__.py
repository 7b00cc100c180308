"""Everything that touches a private or version-dependent part of another library."""
