//! The UCX that has loaded us: its version, its base classes and its log.
//!
//! Its symbols are found at run time, so building needs no UCX, and a program that opened libuct
//! with `RTLD_LOCAL` works too.

use std::error::Error;
use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_uint, c_void};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LAZY};

use crate::abi::{self, BaseIface, Function, IfaceAttr, IfaceOps, InternalOps};
use crate::status::Status;

/// The tables that a component fills change with each minor release.
const VERSION: [c_uint; 2] = [1, 22];

type Any = *const c_void;
type Text = *const c_char;

macro_rules! symbols {
    ($($name:ident: $type:ty,)*) => {
        pub struct Ucx { $(pub $name: $type,)* }

        impl Ucx {
            /// # Safety
            /// `libuct` is of [`VERSION`], and is never unloaded.
            unsafe fn find(libuct: &Library) -> Result<Ucx, libloading::Error> {
                // SAFETY: each type is that of the symbol in this version.
                Ok(unsafe { Ucx { $($name: *libuct.get(stringify!($name).as_bytes())?,)* } })
            }
        }
    };
}

symbols! {
    uct_component_register: unsafe extern "C" fn(*mut abi::Component),
    uct_tl_register: unsafe extern "C" fn(*mut abi::Component, *mut abi::Tl),
    uct_md_config_table: Any,
    uct_iface_config_table: Any,
    uct_base_rkey_compare: Function,
    uct_md_base_md_query: unsafe extern "C" fn(*mut abi::MdAttr),
    uct_base_iface_t_class: Any,
    // The last two arguments, a parent and a name, are read only by a build with statistics.
    uct_base_iface_t_init: unsafe extern "C" fn(
        *mut BaseIface, Any, *mut c_int, &IfaceOps, &InternalOps, Any, Any, Any, Any, Any, Text,
    ) -> Status,
    ucs_class_call_cleanup_chain: unsafe extern "C" fn(Any, *mut BaseIface, c_int),
    uct_base_iface_query: unsafe extern "C" fn(*mut BaseIface, *mut IfaceAttr),
    uct_base_iface_progress_enable: Function,
    uct_base_iface_progress_disable: unsafe extern "C" fn(*mut BaseIface, c_uint),
    uct_base_iface_is_reachable: Function,
    uct_base_iface_estimate_perf: Function,
    uct_iface_base_query_v2: Function,
    uct_iface_scope_is_reachable: unsafe extern "C" fn(*mut BaseIface, *const abi::ReachableParams) -> c_int,
    uct_iface_fill_info_str_buf: unsafe extern "C" fn(*const abi::ReachableParams, Text, ...),
    uct_iface_handle_ep_err: unsafe extern "C" fn(*mut BaseIface, Any, Status) -> Status,
    ucs_topo_get_sysfs_dev: unsafe extern "C" fn(Text, Text, c_uint) -> u8,
    ucs_calloc: unsafe extern "C" fn(usize, usize, Text) -> *mut c_void,
    // It starts with the default log component, which starts with its level.
    ucs_global_opts: *const c_uint,
    ucs_log_dispatch: unsafe extern "C" fn(Text, c_uint, Text, Level, *const c_uint, Text, ...),
}

// SAFETY: it holds only addresses in libraries that stay loaded.
unsafe impl Send for Ucx {}
// SAFETY: as above.
unsafe impl Sync for Ucx {}

static UCX: OnceLock<Ucx> = OnceLock::new();

pub fn ucx() -> &'static Ucx {
    UCX.get().expect("UCX calls only a registered component")
}

/// Finds the running UCX, unless it is of another version.
pub fn attach() -> Result<(), Box<dyn Error>> {
    // SAFETY: the library is loaded already, so this runs none of its code.
    let libuct = unsafe { Library::open(Some("libuct.so.0"), RTLD_LAZY | libc::RTLD_NOLOAD) }?;
    let path = path_of(&libuct)?;
    let [major, minor, release] = version(&path.with_file_name("libucp.so.0"))?;
    if [major, minor] != VERSION {
        let ([ours, ours_minor], path) = (VERSION, path.display());
        return Err(format!(
            "it is for UCX {ours}.{ours_minor}, and {path} is of UCX {major}.{minor}.{release}; \
             use UCX {ours}.{ours_minor}, or take the plug-in out of UCX_PLUGIN_PATH"
        )
        .into());
    }
    // SAFETY: the version is right, and the handle is leaked below.
    let _ = UCX.set(unsafe { Ucx::find(&libuct) }?);
    libuct.into_raw();
    Ok(())
}

fn path_of(libuct: &Library) -> Result<&Path, Box<dyn Error>> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: only the symbol's address is used. On success `dladdr` fills `info` with a name that
    // lives as long as the library.
    unsafe {
        if libc::dladdr(*libuct.get(b"uct_query_components")?, info.as_mut_ptr()) == 0 {
            return Err("cannot tell where libuct is".into());
        }
        let name = CStr::from_ptr(info.assume_init().dli_fname);
        Ok(Path::new(OsStr::from_bytes(name.to_bytes())))
    }
}

/// Of UCX's libraries, only libucp knows the version.
fn version(libucp: &Path) -> Result<[c_uint; 3], libloading::Error> {
    type GetVersion = unsafe extern "C" fn(*mut c_uint, *mut c_uint, *mut c_uint);
    let [mut major, mut minor, mut release] = [0; 3];
    // SAFETY: this is UCX's own library, and a function of its stable API.
    unsafe {
        let libucp = Library::open(Some(libucp), RTLD_LAZY | libc::RTLD_NODELETE)?;
        libucp.get::<GetVersion>(b"ucp_get_version")?(&mut major, &mut minor, &mut release);
    }
    Ok([major, minor, release])
}

/// `ucs_log_level_t`.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Level {
    /// UCX ends the process.
    Fatal = 0,
    Error = 1,
    Diagnostic = 3,
}

pub fn c_text(text: &dyn Display) -> CString {
    CString::new(text.to_string().replace('\0', " ")).unwrap_or_default()
}

/// Writes a line to UCX's log, if there is a UCX and `UCX_LOG_LEVEL` asks for it.
#[cold]
pub fn log(level: Level, message: &dyn Display) {
    let Some(ucx) = UCX.get() else { return };
    let (settings, source) = (ucx.ucs_global_opts, c"uct_rs".as_ptr());
    // SAFETY: the settings are UCX's own, and the format takes one string.
    unsafe {
        if level as c_uint <= *settings {
            let (format, text) = (c"%s".as_ptr(), c_text(message));
            (ucx.ucs_log_dispatch)(source, 0, source, level, settings, format, text.as_ptr());
        }
    }
}

/// Gives UCX a list, which it frees.
pub fn hand_over<T>(
    items: Vec<T>,
    list: &mut MaybeUninit<*mut T>,
    len: &mut MaybeUninit<c_uint>,
) -> Result<(), Status> {
    // SAFETY: the name is a C string.
    let start = unsafe { (ucx().ucs_calloc)(items.len() + 1, size_of::<T>(), c"uct_rs".as_ptr()) };
    if start.is_null() {
        return Err(Status::NO_MEMORY);
    }
    let list = list.write(start.cast());
    len.write(items.len() as c_uint);
    for (index, item) in items.into_iter().enumerate() {
        // SAFETY: the allocation has room for every item.
        unsafe { list.add(index).write(item) };
    }
    Ok(())
}
