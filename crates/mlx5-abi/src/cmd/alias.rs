//! Keys that one function of an adapter exports, and the aliases by which another uses them.

/// The `obj_type` of a memory key.
pub const MKEY: u16 = 0xff01;

table! {
    /// `allow_other_vhca_access_in`.
    allow_in[0x40] {
        OBJECT_TYPE: 0x90, 16;
        /// The key's index.
        OBJECT_ID: 0xa0, 32;
        +
        /// A password, which an alias must repeat.
        ACCESS_KEY: 0x100, 0x100;
    }
}

table! {
    /// `create_alias_obj_in`.
    create_in[0x50] {
        OBJ_TYPE: 0x30, 16;
        ALIAS_OBJECT: 0x60, 1;
        /// The exporting function.
        VHCA_ID: 0x80, 16;
        /// The index of its key.
        OBJECT_ID: 0xa0, 32;
        /// `metadata_1`: the protection domain of the alias.
        PD: 0x200, 32;
        +
        ACCESS_KEY: 0x100, 0x100;
    }
}

table! {
    /// `create_alias_obj_out`. The alias has the index in [`reply::OBJECT`](crate::cmd::reply::OBJECT).
    create_out[0x50] {
        /// Not 0 if the alias is of no use.
        STATUS: 0x9d, 3;
    }
}
