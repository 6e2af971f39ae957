//! How an endpoint ends: by flush, by force or by failure; and the probes that find a failure.

use std::mem;
use std::sync::Arc;

use uct::{Ep, Iface, Sender};

use crate::endpoint::{Farewell, State};
use crate::inbound::{Inbound, Sink};
use crate::link::{IGNORED, Stop, discard};
use crate::mail::Mail;
use crate::request::{Awaits, Line, Work};
use crate::wire::{Letter, Packet, charge};
use crate::worker::Core;
use crate::{Cause, Completion, EndpointId, Error, Event, Failure, Worker};

/// Enough to empty the longest receive queue, and a bound if other peers keep filling it.
const DRAINING_BURSTS: usize = 1024;

/// How to close an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Close {
    /// Lets the operations of both sides finish, which needs the peer's progress. The peer then
    /// gets [`Event::Closed`]. Its long tagged messages that match no posted receive are declined.
    /// So are its messages that find the window full, once one is left unreceived here.
    Flush,
    /// Ends every operation now, with [`Cause::Aborted`]. The peer's endpoint fails.
    Force,
}

/// Is told of an endpoint's failure, in place of [`Event::Failed`].
pub type ErrorHandler = Box<dyn FnOnce(&mut Worker, EndpointId, &Failure) + Send>;

impl Worker {
    /// Closes an endpoint. `token` completes after all its operations, and that ends its id; a
    /// failure meanwhile is reported there and nowhere else. A close by force may follow one by flush.
    pub fn close(&mut self, id: EndpointId, how: Close, token: u64) -> Result<(), Error> {
        let core = &mut self.core;
        let ep = core.endpoints.get_mut(id)?;
        let closes = &mut ep.about.closes;
        if closes
            .iter()
            .any(|&(earlier, _)| earlier == how || earlier == Close::Force)
        {
            return Err(Error::Closing);
        }
        closes.push((how, token));
        if ep.state == State::Ended {
            // The event of its end is queued, and will now find nothing to report.
            core.conclude(id);
            return Ok(());
        }
        match how {
            Close::Force => core.fail(id.index(), Cause::Aborted, "by this side's user"),
            Close::Flush => {
                if ep.farewell != Farewell::Said || !ep.about.peer.said_bye {
                    core.endpoints.note(id, Packet::Closing);
                }
                core.decline_unexpected(id);
                core.begin_farewell(id);
                let holds = core.endpoints.all[id.index()].window.held != 0;
                if holds && core.unexpected.any(|arrival| arrival.endpoint == id) {
                    core.report_backlog(id);
                }
            }
        }
        self.pump(id.index());
        Ok(())
    }

    /// Sets or removes the endpoint's handler, and returns the one before. The handler that it has
    /// when its failure's turn comes among the events is called from [`next_event`](Worker::next_event).
    pub fn set_error_handler(
        &mut self,
        id: EndpointId,
        handler: Option<ErrorHandler>,
    ) -> Result<Option<ErrorHandler>, Error> {
        let about = &mut self.core.endpoints.get_mut(id)?.about;
        Ok(mem::replace(&mut about.handler, handler))
    }

    /// Fails an endpoint at its peer's word. That comes by another way than its messages, so those
    /// that the adapter has acknowledged are delivered first.
    pub(crate) fn fail_after_arrivals(&mut self, id: EndpointId, cause: Cause, detail: &str) {
        let ep = &self.core.endpoints.all[id.index()];
        let first = ep.link.plan.lanes.first().map(|lane| lane.iface);
        if let Some(iface) = first.filter(|_| !ep.is_over()) {
            let core = &mut self.core;
            for _ in 0..DRAINING_BURSTS {
                if self.ifaces[iface].progress(&mut Inbound { core, iface }) == 0 {
                    break;
                }
            }
        }
        self.core.fail(id.index(), cause, detail);
    }

    /// Discards the lanes of an endpoint that is over, and concludes it once they hold no buffer.
    pub(crate) fn tear_down(&mut self, index: usize) -> bool {
        let ep = &mut self.core.endpoints.all[index];
        let (id, fresh) = (ep.id, ep.state == State::Ending);
        if fresh {
            ep.state = State::Discarded;
            self.discard_lanes(id);
            self.core.end_requests(id);
        }
        let done = self.core.endpoints.all[index].requests.is_empty();
        if done {
            self.core.conclude(id);
        }
        fresh || done
    }

    fn discard_lanes(&mut self, id: EndpointId) {
        let ep = &mut self.core.endpoints.all[id.index()];
        let failure = ep.about.failure.clone();
        for (lane, lane_ep) in ep.link.plan.lanes.iter().zip(ep.link.eps.drain(..)) {
            match failure {
                Some(_) => discard(&mut self.ifaces[lane.iface], lane_ep),
                None => self.ifaces[lane.iface].close(lane_ep),
            }
        }
        let to = ep.link.peer_id;
        let news =
            failure.filter(|failure| !matches!(failure.cause, Cause::Reset | Cause::Rejected));
        let news = news.map(|failure| Letter::reset(to, failure.cause));
        if let Some(socket) = ep.about.socket.take() {
            self.sockets.hang_up(socket, news.as_ref());
        } else if let Some(letter) = news.filter(|_| to != 0 && to != id.bits())
            && let Some((iface, address)) = ep.about.peer.letterbox.take()
        {
            self.core
                .mail
                .push_back(Mail::Answer(iface, address, letter));
        }
        if let Some((iface, request)) = ep.about.crossed.take() {
            self.core
                .mail
                .push_back(Mail::Received(iface, Letter::Request(request)));
        }
    }

    /// Sends what fails the lane, or brings a reset, if the peer's endpoint is gone. Returns whether
    /// it did. A refused probe stays due, since what it lacks may be held by other endpoints.
    #[cold]
    pub(crate) fn probe(&mut self, index: usize) -> bool {
        let ep = &mut self.core.endpoints.all[index];
        let link = &mut ep.link;
        let sent = if link.plan.checks {
            let (iface, ep) = link.lane(&mut self.ifaces, 0);
            let checked = iface.ep(ep).and_then(|mut lane| lane.check(IGNORED));
            checked.map_err(Stop::from)
        } else {
            let head = Packet::Ping { from: ep.id.bits() }.head(link.peer_id);
            let lane = &link.plan.lanes[0];
            let address = self.core.card.ports[lane.iface].packed_address();
            match head.bytes().len() + address.len() <= lane.max_am {
                true => link.send(&mut self.ifaces, 0, &head, address),
                false => Ok(()),
            }
        };
        ep.about.owes_probe = sent == Err(Stop::Resources);
        if ep.about.owes_probe {
            self.core.endpoints.schedule(index);
        }
        sent.is_ok()
    }
}

impl Core {
    /// Marks an endpoint as failed, unless it is over already. Its next turn does the rest.
    pub(crate) fn fail(&mut self, index: usize, cause: Cause, detail: impl ToString) {
        let ep = &mut self.endpoints.all[index];
        if ep.is_over() {
            return;
        }
        // Both sides had finished, and only the last acknowledgement is missing.
        let finished = ep.farewell == Farewell::Said && ep.about.peer.said_bye;
        if !finished || cause == Cause::Aborted {
            let (peer, detail) = (ep.name().to_owned(), detail.to_string());
            let failure = Failure {
                cause,
                peer,
                detail,
            };
            uct_support::log::debug!(endpoint = %ep.id, %failure, "endpoint failed");
            ep.about.failure = Some(Arc::new(failure));
        }
        self.end(index);
    }

    fn end(&mut self, index: usize) {
        let ep = &mut self.endpoints.all[index];
        (ep.state, ep.gate, ep.heard_as) = (State::Ending, None, !ep.id.bits());
        let id = ep.id;
        self.leaving.remove(&(ep.about.peer.uid, index));
        self.unshare(id);
        self.endpoints.schedule(index);
    }

    /// A message waits for the user. If the user is closing, the peer must not wait for its room.
    #[inline]
    pub(crate) fn report_backlog(&mut self, id: EndpointId) {
        if let Some(ep) = self.endpoints.find(id.bits())
            && ep.farewell != Farewell::NotBegun
            && !ep.about.closes.is_empty()
            && !ep.about.peer.said_bye
            && !mem::replace(&mut ep.about.told_of_backlog, true)
        {
            self.endpoints.note(id, Packet::Backlog);
        }
    }

    /// Lets the next connection to this peer be a new one.
    pub(crate) fn unshare(&mut self, id: EndpointId) {
        let uid = self.endpoints.all[id.index()].about.peer.uid;
        if self.by_peer.get(&uid) == Some(&id) {
            self.by_peer.remove(&uid);
        }
    }

    pub(crate) fn begin_farewell(&mut self, id: EndpointId) {
        let ep = &mut self.endpoints.all[id.index()];
        if ep.farewell == Farewell::NotBegun {
            (ep.farewell, ep.gate) = (Farewell::Draining, None);
            // Only an endpoint by address can be taken for the predecessor of another.
            if self.by_peer.get(&ep.about.peer.uid) == Some(&id) {
                self.leaving.insert((ep.about.peer.uid, id.index()));
            }
        }
        // Until the peer has answered, its own request may cross ours and must find this endpoint.
        if ep.state != State::Requesting {
            self.unshare(id);
        }
        self.keep_alive(id);
        self.endpoints.schedule(id.index());
    }

    /// Takes the next step of a close by flush, if one is due.
    pub(crate) fn advance_farewell(&mut self, index: usize) -> bool {
        let ep = &mut self.endpoints.all[index];
        if ep.state != State::Open || !ep.requests.is_empty() {
            return false;
        }
        match ep.farewell {
            Farewell::Draining => ep.farewell = Farewell::Flushing,
            Farewell::Flushing => {
                // The peer may be gone before it could answer a `Sync`.
                (ep.farewell, ep.link.uses_peer_cpu) = (Farewell::Said, false);
                ep.notes.push_back(Packet::Bye);
            }
            Farewell::Said if ep.about.peer.said_bye => {
                self.end(index);
                return true;
            }
            Farewell::NotBegun | Farewell::Said => return false,
        }
        let id = ep.id;
        self.enqueue(id, Line::User, Work::Flush(0), None, None);
        self.endpoints.schedule(index);
        true
    }

    fn end_requests(&mut self, id: EndpointId) {
        self.decline_unexpected(id);
        let ep = &mut self.endpoints.all[id.index()];
        let error = ep.error();
        (ep.notes, ep.queue, ep.service) = Default::default();
        let mut keys = ep.requests.clone();
        if let Some(assembly) = ep.assembly.take() {
            self.release(id, charge(assembly.len));
            if let Sink::Matched(receive) = assembly.sink {
                self.events
                    .push_back(receive.end(Err(error.clone()), Some(id), assembly.tag));
            }
        }
        keys.sort_by_key(|&key| self.requests[key].id);
        for key in keys {
            let request = &mut self.requests[key];
            (request.queued, request.broken, request.awaits) = (false, false, Awaits::Nothing);
            request.result = Err(error.clone());
            self.settle(key);
        }
    }

    /// Tells the user of the end, by the completion of a close or else by an event.
    fn conclude(&mut self, endpoint: EndpointId) {
        let ep = &mut self.endpoints.all[endpoint.index()];
        ep.state = State::Ended;
        if ep.about.lost_messages && ep.about.failure.is_none() {
            let detail = "it closed without receiving all that was sent".into();
            let failure = Failure {
                cause: Cause::Reset,
                peer: ep.name().into(),
                detail,
            };
            ep.about.failure = Some(Arc::new(failure));
        }
        let about = &mut ep.about;
        if about.closes.is_empty() && about.known {
            let user_data = about.user_data;
            return self.events.push_back(match about.failure.clone() {
                Some(failure) => Event::Failed {
                    endpoint,
                    user_data,
                    failure,
                },
                None => Event::Closed {
                    endpoint,
                    user_data,
                },
            });
        }
        let error = about
            .failure
            .clone()
            .map(Error::Failed)
            .or(about.unreported.take());
        for &(how, token) in &about.closes {
            let result = error
                .clone()
                .filter(|_| how == Close::Flush)
                .map_or(Ok(()), Err);
            let done = Completion {
                token,
                result,
                buffer: None,
                endpoint: Some(endpoint),
                value: 0,
            };
            self.events.push_back(Event::Done(done));
        }
        self.free(endpoint);
    }

    pub(crate) fn free(&mut self, id: EndpointId) {
        if self.endpoints.get(id).is_ok() {
            let window = self.endpoints.all.remove(id.index()).window;
            self.granted -= window.size;
            self.orphaned += window.held;
        }
    }

    /// Has an open endpoint probed from now on, if it is to be and is not yet.
    pub(crate) fn keep_alive(&mut self, id: EndpointId) {
        let ep = &mut self.endpoints.all[id.index()];
        let wanted = ep.about.keepalive || ep.farewell != Farewell::NotBegun;
        if wanted && ep.state == State::Open && !mem::replace(&mut ep.about.probed, true) {
            let at = self.clock.now() + self.config.keepalive_interval;
            self.probes.push_back((at, id));
        }
    }
}
