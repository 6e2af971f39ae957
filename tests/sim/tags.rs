//! The tagged receives of one node. Every buffer is under [watch](crate::watch) while it is not
//! posted, and is posted with its poison.

use std::collections::BTreeMap;

use fastrand::Rng;
use uct::{Buf, Error, Receive, ReceiveId, Sender};

use crate::watch::Watch;

/// A receive that has not ended.
pub struct Posted {
    id: ReceiveId,
    tag: u64,
    mask: u64,
    pub is_canceled: bool,
}

impl Posted {
    pub fn matches(&self, tag: u64) -> bool {
        (self.tag ^ tag) & self.mask == 0
    }
}

#[derive(Default)]
pub struct Receives {
    pub spare: Watch,
    posted: BTreeMap<u64, Posted>,
    last_token: u64,
}

impl Receives {
    pub fn is_empty(&self) -> bool {
        self.posted.is_empty()
    }

    /// Posts a receive for any tag, or for the odd or the even ones.
    pub fn post(&mut self, tx: &mut impl Sender, random: &mut Rng) -> Result<(), Error> {
        let buf = self.spare.take().ok_or(Error::NoResource)?;
        let (tag, mask) = (random.u64(..), u64::from(random.u8(..4) == 0));
        self.last_token += 1;
        match tx.tag_recv(tag, mask, buf, self.last_token) {
            Ok(id) => {
                let posted = Posted {
                    id,
                    tag,
                    mask,
                    is_canceled: false,
                };
                self.posted.insert(self.last_token, posted);
                Ok(())
            }
            Err(refused) => {
                self.spare.put(refused.buf);
                Err(refused.error)
            }
        }
    }

    /// Cancels the newest `count`.
    pub fn cancel(&mut self, tx: &mut impl Sender, count: usize) {
        for posted in self.posted.values_mut().rev().take(count) {
            posted.is_canceled = true;
            tx.cancel_tag_recv(posted.id);
        }
    }

    pub fn end(&mut self, receive: Receive) -> (Posted, Buf) {
        let posted = self.posted.remove(&receive.token);
        (posted.expect("a receive ended twice"), receive.buf.unwrap())
    }
}
