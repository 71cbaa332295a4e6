//! evenkeel: an L4/L7 load balancer and reverse proxy.
//!
//! The modules stand in dependency order: each imports only from those above it.
//! `docs/architecture.md` follows one request through them.

// The vocabulary that every layer shares.
pub mod allocator;
pub mod blocking;
pub mod columns;
pub mod failure;
pub mod message;
pub mod stamp;
pub mod time;

// Decisions, free of sockets and clocks.
pub mod config;

pub mod balance;

pub mod policy;

pub mod sim;

// The running proxy.
pub mod telemetry;

pub mod net;

pub mod api_client;

pub mod trace;

pub mod cluster;

pub mod acme;

pub mod wire;

pub mod disk;

pub mod cache;

pub mod upstream;

pub mod proxy;

pub mod packet;

pub mod admin;

pub mod server;

pub mod cli;
