//! An interface as the sender that it contains.

/// Implements `Sender` and [`Batching`](super::Batching) for an interface, by its send half at the
/// given path of fields.
#[doc(hidden)]
#[macro_export]
macro_rules! forward_sender {
    ($iface:ty, $($field:tt).+) => {
        impl $crate::transport::Batching for $iface {
            #[inline(always)]
            fn begin_batch(&mut self) -> bool {
                $crate::transport::Batching::begin_batch(&mut self.$($field).+)
            }

            #[inline(always)]
            fn end_batch(&mut self) {
                $crate::transport::Batching::end_batch(&mut self.$($field).+)
            }
        }

        impl $crate::transport::Sealed for $iface {}

        impl $crate::Sender for $iface {
            #[inline]
            fn batch<R>(&mut self, post: impl FnOnce(&mut Self) -> R) -> R {
                $crate::transport::batch(self, post)
            }

            #[inline(always)]
            fn ep(&mut self, id: $crate::EpId) -> Result<$crate::View<impl $crate::Ep>, $crate::Error> {
                self.$($field).+.ep(id)
            }

            fn create_ep_on(&mut self, path: u8) -> Result<$crate::EpId, $crate::SetupError> {
                self.$($field).+.create_ep_on(path)
            }

            fn ep_address(&self, id: $crate::EpId) -> Result<Vec<u8>, $crate::SetupError> {
                self.$($field).+.ep_address(id)
            }

            fn connect_ep(
                &mut self,
                id: $crate::EpId,
                peer: &$crate::Address,
                peer_ep: &[u8],
            ) -> Result<(), $crate::SetupError> {
                self.$($field).+.connect_ep(id, peer, peer_ep)
            }

            fn connect_on(
                &mut self,
                path: u8,
                peer: &$crate::Address,
            ) -> Result<$crate::EpId, $crate::SetupError> {
                self.$($field).+.connect_on(path, peer)
            }

            fn close(&mut self, id: $crate::EpId) {
                self.$($field).+.close(id)
            }

            fn fence_all(&mut self) {
                self.$($field).+.fence_all()
            }

            fn flush_all(&mut self, token: u64) -> Result<(), $crate::Error> {
                self.$($field).+.flush_all(token)
            }

            fn tag_recv(
                &mut self,
                tag: u64,
                mask: u64,
                buf: $crate::Buf,
                token: u64,
            ) -> Result<$crate::ReceiveId, $crate::Refused> {
                self.$($field).+.tag_recv(tag, mask, buf, token)
            }

            unsafe fn tag_recv_raw(
                &mut self,
                tag: u64,
                mask: u64,
                span: $crate::Span,
                token: u64,
            ) -> Result<$crate::ReceiveId, $crate::Error> {
                // SAFETY: the caller makes the same promise.
                unsafe { self.$($field).+.tag_recv_raw(tag, mask, span, token) }
            }

            fn cancel_tag_recv(&mut self, id: $crate::ReceiveId) {
                self.$($field).+.cancel_tag_recv(id)
            }

            fn cancel_rendezvous(&mut self, id: $crate::RendezvousId) {
                self.$($field).+.cancel_rendezvous(id)
            }

            #[inline]
            fn capabilities(&self) -> &$crate::Capabilities {
                self.$($field).+.capabilities()
            }

            fn domain(&self) -> &$crate::Domain {
                self.$($field).+.domain()
            }

            fn address(&self) -> &$crate::Address {
                self.$($field).+.address()
            }

            fn check_reachable(&self, peer: &$crate::Address) -> Result<(), $crate::SetupError> {
                self.$($field).+.check_reachable(peer)
            }
        }
    };
}
