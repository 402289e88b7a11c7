"""The hand-off: what peers agree on, which pages travel, leases, and the NIXL agent."""
