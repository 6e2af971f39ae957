//! What an endpoint works with besides itself.

use uct_rc_common::CommonIface;

use crate::av::AvTable;
use crate::dci::set::DciSet;
use crate::fc::state::FlowControl;

/// The parts of an interface that can be borrowed beside one of its endpoints.
pub(crate) struct Context {
    pub(crate) iface: CommonIface,
    pub(crate) dcis: DciSet,
    pub(crate) avs: AvTable,
    pub(crate) fc: FlowControl,
}
