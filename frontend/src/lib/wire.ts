/** Decodes the server's packed responses; `plugin/wire.py` writes them. */

export const PACKED_TYPE = "application/x-layerlens";

const ARRAY_TYPES = {
  float32: Float32Array,
  float64: Float64Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
};

type Path = (string | number)[];
type Holder = Record<string | number, unknown>;

interface Header {
  value: unknown;
  arrays: [path: Path, dtype: keyof typeof ARRAY_TYPES, offset: number, length: number][];
  numbers: [path: Path, text: string][];
}

/** The value, with typed arrays (views into `buffer`) and non-finite numbers in their places. */
export function unpack(buffer: ArrayBuffer): unknown {
  const size = new DataView(buffer).getUint32(0, true);
  const header: Header = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, 4, size)));
  const place = (path: Path, value: unknown) => {
    let holder = header as unknown as Holder;
    let key: string | number = "value";
    for (const next of path) [holder, key] = [holder[key] as Holder, next];
    holder[key] = value;
  };
  for (const [path, dtype, offset, length] of header.arrays) {
    place(path, new ARRAY_TYPES[dtype](buffer, 4 + size + offset, length));
  }
  for (const [path, text] of header.numbers) place(path, Number(text));
  return header.value;
}
