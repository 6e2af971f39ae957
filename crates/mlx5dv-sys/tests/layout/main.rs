//! Our sizes, offsets and constants, as static assertions that the C compiler checks against
//! rdma-core's headers. `CC` and `CPATH` choose another compiler or another release.

mod abi;

use std::mem::offset_of;
use std::process::Command;

/// A C file in the making.
#[derive(Default)]
struct Assertions(String);

impl Assertions {
    fn holds(&mut self, condition: String) {
        self.0 += &format!("_Static_assert({condition}, \"Rust disagrees\");\n");
    }

    fn field(&mut self, c_type: &str, c_field: &str, offset: usize, size: usize) {
        self.holds(format!("offsetof({c_type}, {c_field}) == {offset}"));
        self.holds(format!("sizeof((({c_type} *)0)->{c_field}) == {size}"));
    }

    /// The compiler's complaints, if it has any.
    fn compile(&self) -> Result<(), String> {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("layout.c");
        std::fs::write(&file, [include_str!("../../wrapper.h"), &self.0].concat()).unwrap();
        let compiler = std::env::var_os("CC").unwrap_or("cc".into());
        let output = Command::new(&compiler)
            .arg("-fsyntax-only")
            .arg(&file)
            .output();
        let output = output.unwrap_or_else(|error| panic!("cannot run {compiler:?}: {error}"));
        match output.status.success() {
            true => Ok(()),
            false => Err(String::from_utf8_lossy(&output.stderr).into_owned()),
        }
    }

    fn check(&self) {
        self.compile()
            .unwrap_or_else(|complaints| panic!("{complaints}"));
    }
}

fn size_of_field<T, F>(_: fn(*const T) -> *const F) -> usize {
    size_of::<F>()
}

/// Structures that later releases lengthen. The library learns what we know of one from its
/// `comp_mask` or from another argument.
fn may_grow(c_type: &str, fields: &[&str]) -> bool {
    fields.contains(&"comp_mask") || ["struct ibv_port_attr", "struct mlx5dv_obj"].contains(&c_type)
}

#[test]
#[ignore = "needs a C compiler and rdma-core's headers"]
fn bindings_match_the_headers() {
    let mut c = Assertions::default();
    macro_rules! binding {
        ($name:ident, $c_type:literal, $($field:ident)*) => {{
            type T = mlx5dv_sys::$name;
            let relation = if may_grow($c_type, &[$(stringify!($field)),*]) { ">=" } else { "==" };
            c.holds(format!("sizeof({}) {relation} {}", $c_type, size_of::<T>()));
            c.holds(format!("_Alignof({}) == {}", $c_type, align_of::<T>()));
            $(
                // SAFETY: the closure is never called; it only names the field's type.
                let size = size_of_field(|whole: *const T| unsafe { &raw const (*whole).$field });
                c.field($c_type, stringify!($field).trim_end_matches('_'), offset_of!(T, $field), size);
            )*
        }};
    }
    macro_rules! constant {
        ($name:ident) => {
            c.holds(format!(
                "{} == {}",
                expression(stringify!($name)),
                mlx5dv_sys::$name
            ))
        };
    }
    include!("generated.rs");
    c.check();
}

#[test]
#[ignore = "needs a C compiler and rdma-core's headers"]
fn a_wrong_offset_is_caught() {
    let mut c = Assertions::default();
    c.field(
        "struct ibv_mr",
        "lkey",
        offset_of!(mlx5dv_sys::ibv_mr, rkey),
        4,
    );
    assert!(c.compile().unwrap_err().contains("Rust disagrees"));
}

/// A constant as C can test it at compile time, which it cannot do with a `static const`.
fn expression(name: &str) -> String {
    if let Some(member) = name.strip_prefix("VERBS_DISTANCE_") {
        format!("DISTANCE({member})")
    } else if let Some(member) = name.strip_prefix("VERBS_OFFSET_") {
        format!("offsetof(struct ibv_context, ops.{member})")
    } else {
        name.into()
    }
}
