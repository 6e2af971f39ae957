//! The kernel's side of RDMA verbs, in user space, over a software ConnectX.
//!
//! `mlx5-emu run` loads this library into unmodified programs with `LD_PRELOAD`. It redirects
//! their view of `/sys` and `/dev`, answers the ioctls of libibverbs and libmlx5 as the kernel's
//! `mlx5_ib` driver would, and runs one [`mlx5_emu::Nic`] for each device that a process opens.
//! The data path is untouched: the NIC's thread finds doorbells in memory.

mod adapter;
mod context;
mod device;
mod devx;
mod errno;
mod events;
mod handles;
mod interpose;
mod ioctl;
mod pace;
mod paths;
mod pin;
mod process;
mod recorder;
mod uar;
mod uverbs;
