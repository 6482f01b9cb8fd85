//! Tests of individual WASI functions, called through a module that re-exports its imports.
//!
//! Structures are written as 64-bit words. An iovec is `address | length << 32`. A poll subscription is six
//! words: user data, type (0 clock, 1 read, 2 write), clock ID or descriptor, timeout in nanoseconds, precision
//! and flags. An event starts with the user data and `errno | type << 16`. A `filestat` has the file type (4
//! regular, 7 symbolic link) at offset 16, the link count at 24, the size at 32, and the modification time at
//! 48.

use std::path::Path;
use std::time::{Duration, Instant};
use stillpoint::wasi::{self, Wasi};
use stillpoint::{Config, Engine, Instance, Linker, Memory, Module, Store, Trap, Val, ValType};

/// The name and parameter types of each WASI function: `i` is an `i32`, and `l` an `i64`.
const SIGNATURES: &str = "clock_res_get:ii clock_time_get:ili random_get:ii poll_oneoff:iiii fd_allocate:ill fd_advise:illi \
    fd_close:i fd_sync:i fd_datasync:i fd_fdstat_get:ii fd_fdstat_set_flags:ii fd_filestat_get:ii fd_filestat_set_size:il \
    fd_filestat_set_times:illi fd_pread:iiili fd_pwrite:iiili fd_read:iiii fd_write:iiii fd_renumber:ii fd_seek:ilii \
    fd_tell:ii fd_prestat_get:ii fd_prestat_dir_name:iii fd_readdir:iiili path_create_directory:iii \
    path_remove_directory:iii path_unlink_file:iii path_filestat_get:iiiii path_filestat_set_times:iiiilli \
    path_link:iiiiiii path_open:iiiiillii path_readlink:iiiiii path_rename:iiiiii path_symlink:iiiii sock_accept:iii";

// WASI errno values.
const AGAIN: i32 = 6;
const BADF: i32 = 8;
const EXIST: i32 = 20;
const INVAL: i32 = 28;
const IO: i32 = 29;
const LOOP: i32 = 32;
const NOENT: i32 = 44;
const NOTDIR: i32 = 54;
const NOTEMPTY: i32 = 55;
const NOTSOCK: i32 = 57;
const PERM: i32 = 63;
const ROFS: i32 = 69;
const SPIPE: i32 = 70;

// The `lookupflags` and `oflags` of `path_open`.
const NO_FOLLOW: i64 = 0;
const FOLLOW: i64 = 1;
const O_CREAT: i64 = 1;
const O_DIRECTORY: i64 = 2;
const O_EXCL: i64 = 4;
const O_TRUNC: i64 = 8;

// The `whence` of `fd_seek`.
const SEEK_SET: i64 = 0;
const SEEK_END: i64 = 2;
/// The flag with which a `filestat_set_times` function sets only the modification time.
const SET_MODIFICATION_TIME: i64 = 4;

/// The file descriptor of the preopened directory.
const ROOT_FD: i64 = 3;
// The rights to call the functions of the same names.
const FD_DATASYNC: i64 = 1;
const FD_READ: i64 = 1 << 1;
const FD_WRITE: i64 = 1 << 6;
const FD_ALLOCATE: i64 = 1 << 8;
const FD_READDIR: i64 = 1 << 14;
const FD_FILESTAT_SET_SIZE: i64 = 1 << 22;
const READ_WRITE: i64 = FD_READ | FD_WRITE;
/// The guest address that receives a call's result.
const OUT_PTR: i64 = 1000;
/// The guest address of a call's input array: iovecs or poll subscriptions.
const LIST_PTR: i64 = 100;
const HOUR_NANOS: i64 = 3_600_000_000_000;

enum Arg<'a> {
    Number(i64),
    /// A string, which is copied to guest memory and passed as a pointer and a length.
    Text(&'a str),
}

impl From<i64> for Arg<'_> {
    fn from(number: i64) -> Self {
        Self::Number(number)
    }
}

impl<'a> From<&'a str> for Arg<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(text)
    }
}

/// Calls a WASI function through `$guest`, and returns its errno. Panics if the call traps.
macro_rules! call {
    ($guest:ident.$name:ident($($arg:expr),*)) => {
        $guest.call(stringify!($name), vec![$($arg.into()),*]).unwrap()
    };
}

// Declared after `call!`, so that the macro is in scope there.
mod streams;

fn create_wasi() -> Wasi {
    Wasi::new(Vec::new(), &[])
}

/// An instance of a module that re-exports every function in `SIGNATURES`.
struct Guest {
    store: Store<Wasi>,
    instance: Instance,
    memory: Memory,
}

impl Guest {
    fn new(directory: &Path) -> Self {
        Self::with_wasi(create_wasi().with_dir(directory, "/data").unwrap())
    }

    fn with_wasi(wasi: Wasi) -> Self {
        let format_import = |(name, params): (&str, &str)| {
            let params: String = params.chars().map(|ty| if ty == 'i' { " i32" } else { " i64" }).collect();
            format!(
                r#"(func (export "{name}") (import "wasi_snapshot_preview1" "{name}") (param{params}) (result i32))"#
            )
        };
        let imports: String = SIGNATURES
            .split_whitespace()
            .filter_map(|signature| signature.split_once(':'))
            .map(format_import)
            .collect();
        let engine = Engine::new(&Config::default()).unwrap();
        let mut linker = Linker::new();
        wasi::add_to_linker(&mut linker, |wasi| wasi);
        let module =
            Module::new(&engine, format!(r#"(module {imports} (memory (export "memory") 1))"#)).unwrap();
        let mut store = Store::new(&engine, wasi).unwrap();
        let instance = linker.instantiate(&mut store, &module).unwrap();
        Self { memory: instance.get_memory("memory").unwrap(), store, instance }
    }

    /// Calls the WASI function `name`, and returns its errno.
    fn call(&mut self, name: &str, args: Vec<Arg>) -> stillpoint::Result<i32> {
        let mut numbers = Vec::new();
        for (index, arg) in args.iter().enumerate() {
            match *arg {
                Arg::Number(number) => numbers.push(number),
                Arg::Text(text) => {
                    // Each argument has a 1 KiB slot, starting at 32 KiB.
                    let address = (32 + index as u64) << 10;
                    self.memory.write(address, text.as_bytes()).unwrap();
                    numbers.extend([address as i64, text.len() as i64]);
                }
            }
        }
        let function = self.instance.get_func(name).unwrap();
        let to_val = |(number, ty): (i64, &ValType)| {
            if *ty == ValType::I32 { Val::I32(number as i32) } else { Val::I64(number) }
        };
        let args: Vec<_> = numbers.into_iter().zip(function.ty().params.iter()).map(to_val).collect();
        let results = function.call(&mut self.store, &args)?;
        Ok(results[0].to_string().parse().unwrap())
    }

    fn load_bytes(&self, address: i64, length: i64) -> Vec<u8> {
        let mut bytes = vec![0; length as usize];
        self.memory.read(address as u64, &mut bytes).unwrap();
        bytes
    }

    fn load_i64(&self, address: i64) -> i64 {
        i64::from_le_bytes(self.load_bytes(address, 8).try_into().unwrap())
    }

    /// Loads 32 bits from `address`, and zero-extends them.
    fn load_u32(&self, address: i64) -> i64 {
        self.load_i64(address) & 0xffff_ffff
    }

    fn store_words(&self, address: i64, words: &[i64]) {
        let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        self.memory.write(address as u64, &bytes).unwrap();
    }

    /// Calls `fd_write` once, and returns the byte count or the errno.
    fn write_bytes(&mut self, fd: i64, bytes: &[u8]) -> Result<i64, i32> {
        self.memory.write(200, bytes).unwrap();
        self.store_words(LIST_PTR, &[200 | (bytes.len() as i64) << 32]);
        match call!(self.fd_write(fd, LIST_PTR, 1, OUT_PTR)) {
            0 => Ok(self.load_u32(OUT_PTR)),
            errno => Err(errno),
        }
    }

    /// Calls `fd_read` once, and returns the bytes or the errno.
    fn read_bytes(&mut self, fd: i64) -> Result<Vec<u8>, i32> {
        self.store_words(LIST_PTR, &[200 | 100 << 32]);
        match call!(self.fd_read(fd, LIST_PTR, 1, OUT_PTR)) {
            0 => Ok(self.load_bytes(200, self.load_u32(OUT_PTR))),
            errno => Err(errno),
        }
    }

    /// Returns the base rights and the inheritable rights of `fd`.
    fn get_rights(&mut self, fd: i64) -> [i64; 2] {
        assert_eq!(call!(self.fd_fdstat_get(fd, OUT_PTR)), 0);
        [self.load_i64(OUT_PTR + 8), self.load_i64(OUT_PTR + 16)]
    }

    /// Opens `path` relative to `ROOT_FD`, and returns the file descriptor or the errno.
    fn open_path(&mut self, path: &str, lookup_flags: i64, open_flags: i64, rights: i64) -> Result<i64, i32> {
        match call!(self.path_open(ROOT_FD, lookup_flags, path, open_flags, rights, 0, 0, OUT_PTR)) {
            0 => Ok(self.load_u32(OUT_PTR)),
            errno => Err(errno),
        }
    }
}

#[test]
fn a_file_is_written_and_read_back() {
    let directory = tempfile::tempdir().unwrap();
    let mut guest = Guest::new(directory.path());
    assert_eq!(guest.open_path("notes", FOLLOW, 0, READ_WRITE), Err(NOENT));
    let fd = guest.open_path("notes", FOLLOW, O_CREAT, READ_WRITE).unwrap();
    assert_eq!((fd, guest.open_path("notes", FOLLOW, O_CREAT | O_EXCL, READ_WRITE)), (4, Err(EXIST)));
    guest.memory.write(200, b"hello, world").unwrap();
    guest.store_words(LIST_PTR, &[207 | 5 << 32, 200 | 5 << 32]);
    assert_eq!((call!(guest.fd_write(fd, LIST_PTR, 2, OUT_PTR)), guest.load_u32(OUT_PTR)), (0, 10));
    assert_eq!(call!(guest.fd_pwrite(fd, LIST_PTR + 8, 1, 1, OUT_PTR)), 0);
    assert_eq!((call!(guest.fd_tell(fd, OUT_PTR)), guest.load_i64(OUT_PTR)), (0, 10));
    assert_eq!(std::fs::read(directory.path().join("notes")).unwrap(), b"whelloello");

    guest.store_words(LIST_PTR, &[300 | 2 << 32, 400 | 50 << 32]);
    assert_eq!((call!(guest.fd_seek(fd, -6, SEEK_END, OUT_PTR)), guest.load_i64(OUT_PTR)), (0, 4));
    assert_eq!((call!(guest.fd_read(fd, LIST_PTR, 2, OUT_PTR)), guest.load_u32(OUT_PTR)), (0, 6));
    assert_eq!([guest.load_bytes(300, 2), guest.load_bytes(400, 5)].concat(), b"loello\0");
    assert_eq!(
        (call!(guest.fd_pread(fd, LIST_PTR, 1, 0, OUT_PTR)), guest.load_bytes(300, 2)),
        (0, b"wh".to_vec())
    );
    assert_eq!(call!(guest.fd_seek(fd, -1, SEEK_SET, OUT_PTR)), INVAL);

    // Flag 1 is append mode, so the write ignores the seek.
    assert_eq!([call!(guest.fd_filestat_set_size(fd, 3)), call!(guest.fd_fdstat_set_flags(fd, 1))], [0; 2]);
    assert_eq!(
        [call!(guest.fd_seek(fd, 0, SEEK_SET, OUT_PTR)), call!(guest.fd_write(fd, LIST_PTR, 1, OUT_PTR))],
        [0; 2]
    );
    assert_eq!(std::fs::read(directory.path().join("notes")).unwrap(), b"whewh");
    // An `fdstat` starts with `file type | flags << 16`.
    assert_eq!((call!(guest.fd_fdstat_get(fd, OUT_PTR)), guest.load_u32(OUT_PTR)), (0, 4 | 1 << 16));
    assert_eq!(
        [call!(guest.fd_sync(fd)), call!(guest.fd_datasync(ROOT_FD)), call!(guest.fd_advise(fd, 0, 0, 1))],
        [0; 3]
    );
    assert_eq!(
        [
            call!(guest.fd_allocate(fd, 0, 9)),
            call!(guest.fd_filestat_set_times(fd, 0, 5_000_000_000, SET_MODIFICATION_TIME))
        ],
        [0; 2]
    );
    assert_eq!(call!(guest.fd_filestat_get(fd, OUT_PTR)), 0);
    assert_eq!([16, 32, 48].map(|offset| guest.load_i64(OUT_PTR + offset)), [4, 9, 5_000_000_000]);

    let read_only_fd = guest.open_path("new", FOLLOW, O_CREAT | O_EXCL, FD_READ).unwrap();
    assert_eq!(call!(guest.fd_write(read_only_fd, LIST_PTR, 1, OUT_PTR)), BADF);
    assert_eq!(
        [
            call!(guest.fd_renumber(fd, read_only_fd)),
            call!(guest.fd_write(read_only_fd, LIST_PTR, 1, OUT_PTR))
        ],
        [0; 2]
    );
    assert_eq!(
        [call!(guest.fd_close(fd)), call!(guest.fd_close(read_only_fd)), call!(guest.fd_close(read_only_fd))],
        [BADF, 0, BADF]
    );
}

#[test]
fn large_reads_and_writes_preserve_byte_order() {
    const LENGTH: i64 = 3_000_000;
    let directory = tempfile::tempdir().unwrap();
    let mut guest = Guest::new(directory.path());
    let fd = guest.open_path("long", FOLLOW, O_CREAT, READ_WRITE).unwrap();
    let mut bytes = vec![0; LENGTH as usize];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    guest.memory.grow(128).unwrap();
    guest.memory.write(100_000, &bytes).unwrap();
    guest.store_words(
        LIST_PTR,
        &[100_000 | 7 << 32, 100_007 | (LENGTH - 7) << 32, 4_000_000 | (LENGTH + 9) << 32],
    );
    assert_eq!((call!(guest.fd_pwrite(fd, LIST_PTR, 2, 5, OUT_PTR)), guest.load_u32(OUT_PTR)), (0, LENGTH));
    assert_eq!(
        (call!(guest.fd_pread(fd, LIST_PTR + 16, 1, 5, OUT_PTR)), guest.load_u32(OUT_PTR)),
        (0, LENGTH)
    );
    assert!(
        guest.load_bytes(4_000_000, LENGTH) == bytes
            && std::fs::read(directory.path().join("long")).unwrap()[5..] == bytes
    );
}

#[test]
fn directories_are_created_listed_and_removed() {
    let directory = tempfile::tempdir().unwrap();
    let mut guest = Guest::new(directory.path());
    // The upper half of a `prestat` is the length of the directory's name.
    assert_eq!((call!(guest.fd_prestat_get(ROOT_FD, OUT_PTR)), guest.load_i64(OUT_PTR)), (0, 5 << 32));
    assert_eq!(
        (call!(guest.fd_prestat_dir_name(ROOT_FD, OUT_PTR, 5)), guest.load_bytes(OUT_PTR, 5)),
        (0, b"/data".to_vec())
    );
    assert_eq!(call!(guest.fd_prestat_get(ROOT_FD + 1, OUT_PTR)), BADF);
    assert_eq!(call!(guest.path_create_directory(ROOT_FD, "größe")), 0);
    guest.open_path("a", FOLLOW, O_CREAT, READ_WRITE).unwrap();
    let subdirectory_fd = guest.open_path("größe", FOLLOW, O_DIRECTORY, 0).unwrap();
    assert_eq!(guest.open_path("a", FOLLOW, O_DIRECTORY, 0), Err(NOTDIR));
    assert_eq!(
        [
            call!(guest.path_link(ROOT_FD, NO_FOLLOW, "a", subdirectory_fd, "b")),
            call!(guest.path_rename(ROOT_FD, "a", subdirectory_fd, "c"))
        ],
        [0; 2]
    );
    assert_eq!(
        [
            call!(guest.path_symlink("b", subdirectory_fd, "d")),
            call!(guest.path_readlink(subdirectory_fd, "d", 300, 9, OUT_PTR))
        ],
        [0; 2]
    );
    assert_eq!(guest.load_bytes(300, guest.load_u32(OUT_PTR)), b"b");
    assert_eq!(guest.open_path("größe/d", NO_FOLLOW, 0, 0), Err(LOOP));
    assert_eq!(
        call!(guest.path_filestat_set_times(
            subdirectory_fd,
            FOLLOW,
            "d",
            0,
            7_000_000_000,
            SET_MODIFICATION_TIME
        )),
        0
    );
    assert_eq!(
        (
            call!(guest.path_filestat_get(subdirectory_fd, NO_FOLLOW, "d", OUT_PTR)),
            guest.load_i64(OUT_PTR + 16)
        ),
        (0, 7)
    );
    assert_eq!(call!(guest.path_filestat_get(subdirectory_fd, FOLLOW, "d", OUT_PTR)), 0);
    assert_eq!([16, 24, 48].map(|offset| guest.load_i64(OUT_PTR + offset)), [4, 2, 7_000_000_000]);

    // The buffer holds only one complete entry, so each call resumes from the previous cookie. An entry has the
    // next cookie at offset 0, the name's length at 16, and the name at 24.
    let mut names = Vec::new();
    let mut cookie = 0;
    while call!(guest.fd_readdir(subdirectory_fd, 300, 30, cookie, OUT_PTR)) == 0
        && guest.load_u32(OUT_PTR) > 0
    {
        names.push(String::from_utf8(guest.load_bytes(324, guest.load_u32(316))).unwrap());
        cookie = guest.load_i64(300);
    }
    names.sort();
    assert_eq!(names, [".", "..", "b", "c", "d"]);
    assert_eq!(call!(guest.path_remove_directory(ROOT_FD, "größe")), NOTEMPTY);
    assert_eq!(["b", "c", "d"].map(|name| call!(guest.path_unlink_file(subdirectory_fd, name))), [0; 3]);
    assert_eq!(call!(guest.path_remove_directory(ROOT_FD, "größe")), 0);
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}

#[test]
fn no_path_escapes_the_preopened_directory() {
    let parent_directory = tempfile::tempdir().unwrap();
    let directory = parent_directory.path().join("inner");
    let secret = parent_directory.path().join("secret");
    std::fs::create_dir(&directory).unwrap();
    std::fs::write(&secret, "untouched").unwrap();
    std::os::unix::fs::symlink(&secret, directory.join("absolute")).unwrap();
    std::os::unix::fs::symlink("..", directory.join("up")).unwrap();
    let mut guest = Guest::new(&directory);
    for path in ["../secret", secret.to_str().unwrap(), "absolute", "up/secret"] {
        assert_eq!(guest.open_path(path, FOLLOW, O_TRUNC, READ_WRITE), Err(PERM), "{path}");
        assert_eq!(call!(guest.path_filestat_get(ROOT_FD, FOLLOW, path, OUT_PTR)), PERM, "{path}");
    }
    assert_eq!(call!(guest.path_unlink_file(ROOT_FD, "../secret")), PERM);
    assert_eq!(call!(guest.path_rename(ROOT_FD, "up/secret", ROOT_FD, "mine")), PERM);
    assert_eq!(call!(guest.path_link(ROOT_FD, NO_FOLLOW, "../secret", ROOT_FD, "mine")), PERM);
    assert_eq!(call!(guest.path_create_directory(ROOT_FD, "../more")), PERM);
    assert_eq!(
        [call!(guest.fd_seek(1, 0, SEEK_SET, OUT_PTR)), call!(guest.fd_filestat_set_size(1, 0))],
        [SPIPE; 2]
    );
    assert_eq!(
        [call!(guest.sock_accept(1, 0, OUT_PTR)), call!(guest.sock_accept(9, 0, OUT_PTR))],
        [NOTSOCK, BADF]
    );
    assert_eq!(std::fs::read(secret).unwrap(), b"untouched");
}

#[test]
fn a_new_symbolic_link_cannot_refer_to_a_parent_directory() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::create_dir(directory.path().join("inner")).unwrap();
    let mut guest = Guest::new(directory.path());
    // The last link stays inside, but would lead outside if the program renamed it.
    for (target, path) in
        [("..", "link"), ("../file", "link"), ("inner/../../file", "link"), ("../file", "inner/link")]
    {
        assert_eq!(call!(guest.path_symlink(target, ROOT_FD, path)), PERM, "{target}");
        assert!(!directory.path().join(path).is_symlink());
    }
    assert_eq!(call!(guest.path_symlink("./inner/..file", ROOT_FD, "link")), 0);
}

#[test]
fn a_poll_reports_only_ready_events_and_can_be_interrupted() {
    let directory = tempfile::tempdir().unwrap();
    let mut guest = Guest::new(directory.path());
    let fd = guest.open_path("file", FOLLOW, O_CREAT, READ_WRITE).unwrap();
    guest.store_words(
        LIST_PTR,
        &[[11, 0, 1, 30_000_000, 0, 0], [12, 0, 1, HOUR_NANOS, 0, 0], [13, 2, fd, 0, 0, 0]].concat(),
    );
    let start = Instant::now();
    assert_eq!(
        (call!(guest.poll_oneoff(LIST_PTR, 300, 2, OUT_PTR)), guest.load_u32(OUT_PTR), guest.load_i64(300)),
        (0, 1, 11)
    );
    assert!(start.elapsed() >= Duration::from_millis(30));
    assert_eq!((call!(guest.poll_oneoff(LIST_PTR + 48, 300, 2, OUT_PTR)), guest.load_u32(OUT_PTR)), (0, 1));
    assert_eq!([guest.load_i64(300), guest.load_i64(308)], [13, 2 << 16]);
    assert_eq!([0, -1].map(|count| call!(guest.poll_oneoff(LIST_PTR, 300, count, OUT_PTR))), [INVAL; 2]);

    let handle = guest.store.interrupt_handle();
    std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(30));
        handle.interrupt();
    });
    let error =
        guest.call("poll_oneoff", [LIST_PTR + 48, 300, 1, OUT_PTR].map(Arg::from).into()).unwrap_err();
    assert_eq!(error.trap(), Some(Trap::Interrupt));
}

#[test]
fn clocks_are_readable_and_out_of_bounds_pointers_trap() {
    let directory = tempfile::tempdir().unwrap();
    let mut guest = Guest::new(directory.path());
    // WASI defines the clock IDs 0 to 3.
    for clock in 0..4 {
        assert_eq!(
            [call!(guest.clock_res_get(clock, OUT_PTR)), call!(guest.clock_time_get(clock, 0, OUT_PTR + 8))],
            [0; 2]
        );
        assert!(guest.load_i64(OUT_PTR) > 0 && guest.load_i64(OUT_PTR + 8) > 0);
    }
    assert_eq!(call!(guest.clock_time_get(4, 0, OUT_PTR)), INVAL);
    // An iovec of 2^32 - 1 bytes.
    guest.store_words(LIST_PTR, &[-1 << 32]);
    for (name, args) in [
        ("random_get", &[0, -1][..]),
        ("fd_write", &[1, LIST_PTR, 1, OUT_PTR]),
        ("poll_oneoff", &[0, 0, 5000, OUT_PTR]),
    ] {
        let error = guest.call(name, args.iter().copied().map(Arg::from).collect()).unwrap_err();
        assert_eq!(error.trap(), Some(Trap::MemoryOutOfBounds), "{name}");
    }
}

#[test]
fn a_directory_has_no_right_to_set_a_size() {
    // The rights `path_filestat_set_size` and `fd_filestat_set_size`.
    const SET_SIZE: i64 = 1 << 19 | 1 << 22;
    let directory = tempfile::tempdir().unwrap();
    let mut guest = Guest::new(directory.path());
    for fd in [ROOT_FD, guest.open_path(".", FOLLOW, O_DIRECTORY, 0).unwrap()] {
        assert_eq!(call!(guest.fd_fdstat_get(fd, OUT_PTR)), 0);
        // The inheritable rights keep `SET_SIZE`, for files opened through the directory.
        assert_eq!([8, 16].map(|offset| guest.load_i64(OUT_PTR + offset) & SET_SIZE), [0, SET_SIZE]);
    }
}

#[test]
fn a_read_only_directory_reports_no_write_rights() {
    // wasi-libc requests the directory's inheritable rights, minus its write rights for `O_RDONLY`, or minus
    // its read rights for `O_WRONLY`.
    const LIBC_READ_RIGHTS: i64 = FD_READ | FD_READDIR;
    const LIBC_WRITE_RIGHTS: i64 = FD_DATASYNC | FD_WRITE | FD_ALLOCATE | FD_FILESTAT_SET_SIZE;
    // The bit numbers of the WASI rights that modify a file or a directory.
    let write_bits = [6, 8, 9, 10, 11, 12, 16, 17, 19, 20, 22, 23, 24, 25, 26];
    let write_rights: i64 = write_bits.iter().map(|bit| 1 << bit).sum();
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("file"), "hello").unwrap();
    let mut guest = Guest::with_wasi(create_wasi().with_read_only_dir(&directory, "/data").unwrap());
    let [_, inheritable] = guest.get_rights(ROOT_FD);
    assert_eq!(inheritable & write_rights, 0);

    let file = guest.open_path("file", FOLLOW, 0, inheritable & !LIBC_WRITE_RIGHTS).unwrap();
    assert_eq!(guest.read_bytes(file).unwrap(), b"hello");
    let subdirectory = guest.open_path(".", FOLLOW, O_DIRECTORY, inheritable).unwrap();
    for fd in [ROOT_FD, subdirectory, file] {
        assert_eq!(guest.get_rights(fd).map(|rights| rights & write_rights), [0; 2], "fd {fd}");
    }
    // These are `O_WRONLY` and `O_RDWR`.
    for rights in [inheritable & !LIBC_READ_RIGHTS, inheritable] {
        assert_eq!(guest.open_path("file", FOLLOW, 0, rights), Err(ROFS));
    }
}

#[test]
fn a_bad_subscription_fails_only_its_own_event() {
    const EVENTS_PTR: i64 = 2000;
    let directory = tempfile::tempdir().unwrap();
    let mut guest = Guest::new(directory.path());
    let file = guest.open_path("file", FOLLOW, O_CREAT, READ_WRITE).unwrap();
    let timeout = [10, 0, 1, HOUR_NANOS, 0, 0];
    let closed_fd = [11, 1, 99, 0, 0, 0];
    let writable_file = [12, 2, file, 0, 0, 0];
    let unknown_clock = [13, 0, 99, HOUR_NANOS, 0, 0];
    let stdout_as_input = [14, 1, 1, 0, 0, 0];
    guest
        .store_words(LIST_PTR, &[timeout, closed_fd, writable_file, unknown_clock, stdout_as_input].concat());
    assert_eq!(call!(guest.poll_oneoff(LIST_PTR, EVENTS_PTR, 5, OUT_PTR)), 0);
    let get_event = |index| [0, 8].map(|offset| guest.load_i64(EVENTS_PTR + 32 * index + offset));
    let events: Vec<_> = (0..guest.load_u32(OUT_PTR)).map(get_event).collect();
    // The second word holds the errno, and above it the event type.
    let bad_read = i64::from(BADF) | 1 << 16;
    assert_eq!(events, [[11, bad_read], [12, 2 << 16], [13, INVAL.into()], [14, bad_read]]);

    // An error ends the wait for the timeout.
    assert_eq!(call!(guest.poll_oneoff(LIST_PTR, EVENTS_PTR, 2, OUT_PTR)), 0);
    assert_eq!([guest.load_u32(OUT_PTR), guest.load_i64(EVENTS_PTR)], [1, 11]);
}
