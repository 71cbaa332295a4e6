//! Forwarding packets in the kernel: `forwarding = "nat"` and `"direct"`.
//!
//! evenkeel decides, and an nftables table of its own forwards. The table is the only state that
//! matters to an open connection, so it outlives the process, and the next one adopts it. All calls
//! here block.
//!
//! Each part imports only from those above it:
//!
//! | Part | Its job |
//! |---|---|
//! | `service` | What the table should hold, as plain data |
//! | `ruleset` | That data as a script for `nft`. Pure |
//! | `netlink` | Questions to the kernel |
//! | `table`, `conntrack`, `host` | The nftables table, the flows of `nat`, and what the machine must provide |
//! | `plan` | From a frontend and its pool to a service |
//! | `traffic` | Flows, packets and bytes, for reports |
//! | `forwarder` | Keeps the table in step with the pools |

mod conntrack;
mod forwarder;
mod host;
mod netlink;
mod plan;
mod ruleset;
mod service;
mod table;
mod traffic;

pub use forwarder::Forwarder;
pub use plan::{Verdict, max_flows};
pub use traffic::{BackendTraffic, Counts, Published, Traffic};
