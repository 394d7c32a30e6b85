/** The answers of the `tensors/` routes, each with the request that it answers. */
import { useEffect, useState } from "preact/hooks";
import { get, type Params, routeUrl } from "../../api/client";
import { type Query, useLoader } from "../../api/query";
import type { Tile } from "../../lib/tensors/cells";
import type { Item, Stats } from "../../lib/tensors/list";
import type { Index, Region } from "../../lib/tensors/slicing";

/** An old answer stays on screen while the next loads; `asked` tells what it is of. */
export type Answer<T, P> = T & { asked: P };

export interface Summary {
  stats: Stats;
  norm: number;
  counts: Float64Array;
  edges: Float64Array;
  binned_zeros: number;
  sampled: boolean;
  largest: Index | null;
  first_non_finite: Index | null;
}

export function useAnswer<T, P extends Params = Params>(
  route: string,
  params: P | null,
  version: unknown = "",
): Query<Answer<T, P>> {
  return useLoader({ route: `tensors/${route}`, params, version }, async (path, asked) => ({
    ...(await get<T>(path, asked)),
    asked: asked as P,
  }));
}

export const sameRequest = (a: Params, b: Params) => routeUrl("", a) === routeUrl("", b);

/** `stale` is true while the values on screen are still those of another step or tensor. */
export function useTile(tensor: Params, region: Region | null) {
  const query = useAnswer<Tile, Params & Region>("tile", region && { ...tensor, ...region });
  const { data } = query;
  return {
    ...query,
    stale: data !== undefined && !sameRequest(data.asked, { ...data.asked, ...tensor }),
  };
}

type Measured = Pick<Item, "stats" | "error"> & { key: string };

/** The statistics of `count` rows by key, filled in batch by batch. */
export function useStatistics(params: Params, count: number) {
  const [found, setFound] = useState<ReadonlyMap<string, Measured>>(new Map());
  const [error, setError] = useState<string>();
  useEffect(() => {
    const stop = new AbortController();
    const measure = async () => {
      const all: Measured[] = [];
      while (all.length < count) {
        const request = { ...params, start: all.length };
        const { rows } = await get<{ rows: Measured[] }>(
          "tensors/statistics",
          request,
          stop.signal,
        );
        if (rows.length === 0) break;
        all.push(...rows);
        setFound(new Map(all.map((row) => [row.key, row])));
      }
      setError(undefined);
    };
    measure().catch((failure: Error) => stop.signal.aborted || setError(failure.message));
    return () => stop.abort();
  }, [params, count]);
  return { found, error };
}
