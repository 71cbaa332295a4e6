//! The flow of a UDP datagram.
