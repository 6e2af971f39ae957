//! One descriptor to sleep on for several.

use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

/// An epoll set that is readable while any of `sources` is. Their events carry the data 0.
pub fn epoll_set<'a>(
    sources: impl IntoIterator<Item = BorrowedFd<'a>>,
) -> rustix::io::Result<OwnedFd> {
    let set = epoll::create(CreateFlags::CLOEXEC)?;
    for source in sources {
        epoll::add(&set, source, EventData::new_u64(0), EventFlags::IN)?;
    }
    Ok(set)
}
