import { getToolName, isToolUIPart } from "ai";
import Markdown from "react-markdown";
import remarkGfm from "remark-gfm";

const STATES = {
  "approval-requested": "Needs your approval",
  "output-available": "Done",
  "output-error": "Failed",
  "output-denied": "Denied",
};

const Link = ({ href, children }) =>
  /^(https?|mailto):/i.test(href) ? (
    <a href={href} target="_blank" rel="noreferrer">
      {children}
    </a>
  ) : (
    children
  );

// HTML in an answer stays text. An image becomes a link, since loading one could leak the chat.
const components = { a: Link, img: ({ src, alt }) => <Link href={src}>{alt || src}</Link> };

const shown = (value) => (typeof value === "string" ? value : JSON.stringify(value));

export function Message({ message, decide }) {
  // A citation splits a sentence into several parts.
  const parts = [];
  for (const part of message.parts) {
    const last = parts.at(-1);
    if (part.type === "text" && last?.type === "text") last.text += part.text;
    else parts.push({ ...part });
  }
  return (
    <article className={message.role}>
      {parts.map((part, at) => (
        <Part key={at} {...{ part, decide }} role={message.role} />
      ))}
    </article>
  );
}

function Part({ part, role, decide }) {
  if (isToolUIPart(part)) return <Call {...{ part, decide }} />;
  switch (part.type) {
    case "text":
      if (role === "user") return <p>{part.text}</p>;
      return (
        <Markdown remarkPlugins={[remarkGfm]} components={components}>
          {part.text}
        </Markdown>
      );
    case "reasoning":
      return (
        <details className="quiet">
          <summary>{part.state === "streaming" ? "Thinking…" : "Thoughts"}</summary>
          <p>{part.text}</p>
        </details>
      );
    case "file":
      return <span className="chip">{part.filename ?? part.mediaType}</span>;
    case "source-url":
    case "source-document":
      return (
        <span className="chip">
          <Link href={part.url}>{part.title}</Link>
        </span>
      );
  }
}

function Call({ part, decide }) {
  const answer = (approved) => () => decide({ id: part.approval.id, approved });
  const result = part.errorText ?? part.output;
  return (
    <section className={`call ${part.state}`}>
      <h3>
        <code>{getToolName(part)}</code>
        <span>{STATES[part.state] ?? "Running…"}</span>
      </h3>
      <dl>
        {Object.entries(part.input ?? {}).map(([name, value]) => (
          <div key={name}>
            <dt>{name}</dt>
            <dd>{shown(value)}</dd>
          </div>
        ))}
      </dl>
      {result !== undefined && <output>{shown(result)}</output>}
      {part.state === "approval-requested" && (
        <footer>
          <button onClick={answer(false)}>Deny</button>
          <button className="primary" onClick={answer(true)}>
            Allow
          </button>
        </footer>
      )}
    </section>
  );
}
