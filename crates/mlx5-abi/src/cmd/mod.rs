//! Firmware commands, which DEVX passes from a program to the adapter.
//!
//! A command is an input and an output *mailbox*: big-endian bit fields, numbered from the most
//! significant bit of the first byte. Each table here gives name, bit offset and width, and is
//! named after its `*_bits` structure in `mlx5_ifc.h` (rdma-core) or `ib_mlx5_ifc.h` (UCX).
//!
//! ```
//! use mlx5_abi::cmd::{header, opcode, qp};
//!
//! let mut input = [0; qp::modify_in::SIZE];
//! header::OPCODE.set(&mut input, opcode::RTR2RTS_QP);
//! qp::qpc::RETRY_COUNT.within(qp::modify_in::QPC).set(&mut input, 7u8);
//! assert_eq!(input[..2], [0x05, 0x04]);
//! ```

/// Defines a module for one structure of `$size` bytes: its bit fields, then after a `+` the runs
/// of bytes that it embeds.
macro_rules! table {
    ($(#[$doc:meta])* $table:ident[$size:expr] {
        $($(#[$field_doc:meta])* $field:ident: $offset:literal, $width:literal;)*
        $(+ $($(#[$part_doc:meta])* $part:ident: $part_offset:literal, $part_width:literal;)*)?
    }) => {
        $(#[$doc])*
        pub mod $table {
            /// Size in bytes.
            pub const SIZE: usize = $size;
            /// Its bit fields.
            pub const FIELDS: &[$crate::cmd::Field] = &[$($field),*];
            $(
                #[doc = concat!(stringify!($width), " bits at ", stringify!($offset), ".")]
                $(#[$field_doc])*
                pub const $field: $crate::cmd::Field =
                    $crate::cmd::Field::new(stringify!($field), $offset, $width);
                #[allow(clippy::int_plus_one, reason = "some widths are 1")]
                const _: () = assert!($offset + $width <= SIZE * 8);
            )*
            $($(
                #[doc = concat!(stringify!($part_width), " bits at ", stringify!($part_offset), ".")]
                $(#[$part_doc])*
                pub const $part: $crate::cmd::Part =
                    $crate::cmd::Part::new($part_offset, $part_width);
                const _: () = assert!($part_offset + $part_width <= SIZE * 8);
            )*)?
        }
    };
}

/// Defines a module for the values of one field.
macro_rules! values {
    ($(#[$doc:meta])* $module:ident: $type:ty { $($(#[$value_doc:meta])* $name:ident = $value:expr;)* }) => {
        $(#[$doc])*
        pub mod $module {
            $(
                #[doc = concat!("`", stringify!($value), "`.")]
                $(#[$value_doc])*
                pub const $name: $type = $value;
            )*
        }
    };
}

pub mod alias;
pub mod caps;
pub mod cq;
pub mod dct;
mod describe;
mod field;
pub mod mkey;
pub mod port;
pub mod qp;
pub mod rmp;
pub mod xrq;

pub use describe::take_fields;
pub use field::{Field, Part};

table! {
    /// How every input mailbox starts. For a command that only names an object, it is all there is.
    header[0x10] {
        OPCODE: 0x00, 16;
        /// The user context, which the kernel fills in.
        UID: 0x10, 16;
        OP_MOD: 0x30, 16;
        /// The `qpn`, `cqn`, `rmpn`, `dctn` or `mkey_index` that the command acts on.
        OBJECT: 0x48, 24;
    }
}

table! {
    /// How every output mailbox starts. For a command that creates an object, it is all there is.
    reply[0x10] {
        /// A [`Status`](super::Status).
        STATUS: 0x00, 8;
        /// Tells apart the causes of one status. Its values belong to the firmware.
        SYNDROME: 0x20, 32;
        /// The `qpn`, `cqn`, `rmpn`, `dctn` or `mkey_index` that was created.
        OBJECT: 0x48, 24;
    }
}

values! {
    /// Values of [`header::OPCODE`].
    opcode: u16 {
        QUERY_HCA_CAP = 0x100;
        CREATE_MKEY = 0x200;
        CREATE_CQ = 0x400;
        CREATE_QP = 0x500;
        RST2INIT_QP = 0x502;
        INIT2RTR_QP = 0x503;
        RTR2RTS_QP = 0x504;
        RTS2RTS_QP = 0x505;
        /// `2ERR_QP`.
        TO_ERR_QP = 0x507;
        /// `2RST_QP`.
        TO_RST_QP = 0x50a;
        QUERY_QP = 0x50b;
        INIT2INIT_QP = 0x50e;
        CREATE_DCT = 0x710;
        CREATE_XRQ = 0x717;
        SET_XRQ_DC_PARAMS_ENTRY = 0x726;
        QUERY_HCA_VPORT_CONTEXT = 0x762;
        QUERY_LAG = 0x842;
        CREATE_RMP = 0x90c;
        CREATE_GENERAL_OBJECT = 0xa00;
        ALLOW_OTHER_VHCA_ACCESS = 0xb16;
    }
}

values! {
    /// Events that a program can subscribe to (`enum mlx5_event` in Linux).
    event: u16 {
        COMPLETION = 0x00;
        COMM_EST = 0x02;
        CQ_ERROR = 0x04;
        WQ_CATAS_ERROR = 0x05;
        WQ_INVAL_REQ_ERROR = 0x10;
        WQ_ACCESS_ERROR = 0x11;
        SRQ_LAST_WQE = 0x13;
        SRQ_CATAS_ERROR = 0x12;
        XRQ_ERROR = 0x18;
    }
}

byte_code! {
    /// The firmware's verdict on a command (`MLX5_CMD_STAT_*`).
    Status {
        /// The command was carried out.
        OK = 0x00, "OK";
        /// The adapter has failed.
        INTERNAL_ERROR = 0x01, "INTERNAL_ERROR";
        /// The opcode or its modifier is not supported.
        BAD_OP = 0x02, "BAD_OP";
        /// A field is out of range or not supported.
        BAD_PARAM = 0x03, "BAD_PARAM";
        /// A field names an object that does not exist.
        BAD_RESOURCE = 0x05, "BAD_RESOURCE";
        /// The object is in use.
        RESOURCE_BUSY = 0x06, "RESOURCE_BUSY";
        /// The request exceeds a capability.
        EXCEEDS_LIMIT = 0x08, "EXCEEDS_LIMIT";
        /// No more such objects can be made.
        NO_RESOURCES = 0x0f, "NO_RESOURCES";
        /// The queue pair is not in the state that the transition starts from.
        BAD_QP_STATE = 0x10, "BAD_QP_STATE";
        /// The input mailbox is too short.
        BAD_INPUT_LEN = 0x50, "BAD_INPUT_LEN";
        /// The output mailbox is too short.
        BAD_OUTPUT_LEN = 0x51, "BAD_OUTPUT_LEN";
    }
}
