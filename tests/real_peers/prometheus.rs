//! A real Prometheus, with the alert rules and the dashboard.
