//! Memory layouts of ConnectX (mlx5) adapters. This crate holds no state.

#![no_std]
#![forbid(unsafe_code)]
