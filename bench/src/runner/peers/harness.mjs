// Runs a module on V8 or JavaScriptCore, with the imports and the output format of `stillpoint run`.
//
//     node harness.mjs MODULE_PATH INVOCATION_JSON
//     bun harness.mjs MODULE_PATH INVOCATION_JSON
import { readFileSync, writeSync } from "node:fs";
import { argv, env as inheritedVariables, versions } from "node:process";
import { WASI } from "node:wasi";

/**
 * @typedef {object} Invocation
 * @property {string | null} invoke The export to call, or null for `_start`.
 * @property {string[]} args The export's arguments, or the WASI arguments if `invoke` is null.
 * @property {[string, string | null][]} env The name and value of each variable. A null value is inherited.
 * @property {[string, string][]} dirs The guest path and host path of each preopened directory.
 * @property {boolean} trapUnknown Whether unknown function imports link to stubs that throw.
 */

const STDOUT_FD = 1;
const LINE_FEED = 10;
const WASI_SUCCESS = 0;
const WASM_PAGE_BYTES = 65536;
/** An upper bound on the size of a directory entry: a 24-byte header and a name of up to 255 characters. */
const MAX_DIRECTORY_ENTRY_BYTES = 1024;

const [, , modulePath, invocationJson] = argv;
/** @type {Invocation} */
const invocation = JSON.parse(invocationJson);
const exportName = invocation.invoke;
const wasi = new WASI({
  version: "preview1",
  args: [modulePath, ...(exportName === null ? invocation.args : [])],
  env: Object.fromEntries(invocation.env.map(([name, value]) => [name, value ?? inheritedVariables[name]])),
  preopens: Object.fromEntries(invocation.dirs),
  returnOnExit: false,
});

let outputBuffer = "";

function flushOutput() {
  writeSync(STDOUT_FD, outputBuffer);
  outputBuffer = "";
}

/** @param {number} codePoint A code point, or half of a surrogate pair. */
function printChar(codePoint) {
  outputBuffer += String.fromCodePoint(codePoint);
  if (codePoint === LINE_FEED) flushOutput();
}

/**
 * Implements `fd_readdir` on Bun. WASI requires a full buffer unless the directory has ended, but Bun omits a
 * name that does not fit, so programs miss the remaining entries. This function has Bun fill a larger buffer
 * in a temporary memory, and copies the first `length` bytes.
 *
 * @param {number} fd
 * @param {number} address
 * @param {number} length
 * @param {bigint} cookie
 * @param {number} sizeAddress
 */
function readDirectoryOnBun(fd, address, length, cookie, sizeAddress) {
  // The temporary memory holds the resulting size at address 0, followed by the entries.
  const entriesAddress = 8;
  const paddedLength = length + MAX_DIRECTORY_ENTRY_BYTES;
  const temporaryMemory = new WebAssembly.Memory({ initial: Math.ceil(paddedLength / WASM_PAGE_BYTES) + 1 });
  // Bun caches a `DataView` of `memory` in `view`.
  Object.assign(wasi, { memory: temporaryMemory, view: undefined });
  const errno = wasi.wasiImport.fd_readdir(fd, entriesAddress, paddedLength, cookie, 0);
  Object.assign(wasi, { memory, view: undefined });
  if (errno !== WASI_SUCCESS) return errno;

  const size = Math.min(length, new DataView(temporaryMemory.buffer).getUint32(0, true));
  new Uint8Array(memory.buffer).set(new Uint8Array(temporaryMemory.buffer, entriesAddress, size), address);
  new DataView(memory.buffer).setUint32(sizeAddress, size, true);
  return WASI_SUCCESS;
}

const compiledModule = new WebAssembly.Module(readFileSync(modulePath));
const declaredImports = WebAssembly.Module.imports(compiledModule);
const wasiImports = { ...wasi.wasiImport };
// Node's `environ_get` returns EINVAL if there are no variables to copy.
if (invocation.env.length === 0) wasiImports.environ_get = () => WASI_SUCCESS;
if (versions.bun) wasiImports.fd_readdir = readDirectoryOnBun;
// Buffered `print_char` output must precede any later write, and the exit. Only modules that import
// `print_char` pay for the wrappers.
if (declaredImports.some(({ name }) => name === "print_char")) {
  for (const name of ["fd_write", "proc_exit"]) {
    wasiImports[name] = (/** @type {number[]} */ ...operands) => {
      flushOutput();
      return wasi.wasiImport[name](...operands);
    };
  }
}

/** @type {Record<string, WebAssembly.ModuleImports>} */
const imports = {
  wasi_snapshot_preview1: wasiImports,
  bench: { start() {}, end() {} },
  stillpoint: { request_start() {}, request_end() {} },
  spectest: { print_char: printChar },
};
if (invocation.trapUnknown) {
  for (const { module, name, kind } of declaredImports) {
    imports[module] ??= {};
    if (kind === "function") {
      imports[module][name] ??= () => {
        throw new Error(`the unknown import ${module}.${name} was called`);
      };
    }
  }
}
const { exports } = new WebAssembly.Instance(compiledModule, imports);
const memory = /** @type {WebAssembly.Memory} */ (exports.memory ?? new WebAssembly.Memory({ initial: 0 }));
// Bun has no `wasi.initialize`, so `wasi.start` binds the memory, which it requires, and calls `_initialize`.
wasi.start({ exports: { memory, _start: exports._initialize ?? (() => {}) } });

const entryPoint = exports[exportName ?? "_start"];
if (typeof entryPoint === "function") {
  // The call coerces each string to the numeric type of its parameter.
  const results = entryPoint(...invocation.args.map((argument) => (argument === "null" ? null : argument)));
  if (exportName !== null && results !== undefined) outputBuffer += `${[results].flat().join("\n")}\n`;
} else if (exportName !== null) {
  throw new Error(`the module exports no function ${exportName}`);
}
flushOutput();
